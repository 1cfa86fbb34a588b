fitd_library(selftest .)
target_link_libraries(selftest PUBLIC engine kernels_cuda PRIVATE kernels_check m)
