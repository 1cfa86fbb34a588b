pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)
pkg_check_modules(libpng REQUIRED IMPORTED_TARGET libpng)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(fitctl ${sources})
target_link_libraries(fitctl PRIVATE fitd_client common output_file PkgConfig::jansson PkgConfig::libzip
  PkgConfig::libpng m)
