fitd_library(reference .)
target_link_libraries(reference PUBLIC kernels m)
