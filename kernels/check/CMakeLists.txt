fitd_library(kernels_check .)
target_link_libraries(kernels_check PUBLIC kernels PRIVATE m)
