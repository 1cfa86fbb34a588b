add_executable(fitd-gpu main.c)
target_link_libraries(fitd-gpu PRIVATE selftest kernels_cpu)
