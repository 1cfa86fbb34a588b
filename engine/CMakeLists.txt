pkg_check_modules(jansson REQUIRED IMPORTED_TARGET GLOBAL jansson)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)

fitd_library(engine compile data graph keras layers pool train)
target_link_libraries(engine PUBLIC kernels PkgConfig::jansson PRIVATE PkgConfig::libzip)
add_subdirectory(keras/weights)
add_subdirectory(selftest)
