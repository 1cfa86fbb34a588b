# The only program that links HDF5. The engine starts it for each file of weights.
pkg_check_modules(hdf5 REQUIRED IMPORTED_TARGET hdf5)
find_library(HDF5_HL hdf5_hl HINTS ${hdf5_LIBRARY_DIRS} REQUIRED)

add_executable(fitd-weights main.c read.c write.c)
target_link_libraries(fitd-weights PRIVATE kernels ${HDF5_HL} PkgConfig::hdf5)
add_dependencies(engine fitd-weights)
