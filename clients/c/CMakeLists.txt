pkg_check_modules(libcrypto REQUIRED IMPORTED_TARGET libcrypto)

add_library(output_file STATIC output_file.c)
target_link_libraries(output_file PUBLIC common)

# libfitd. The target has a longer name, since the server's is `fitd`.
add_library(fitd_client SHARED access.c adapt.c call.c folder.c jobs.c predict.c request.c results.c
  server.c serving.c storage.c tensorboard.c upload.c)
target_include_directories(fitd_client PUBLIC include)
target_link_libraries(fitd_client PRIVATE api common output_file PkgConfig::grpc PkgConfig::libcrypto m)
target_link_options(fitd_client PRIVATE LINKER:--no-undefined LINKER:--as-needed
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(fitd_client PROPERTIES OUTPUT_NAME fitd SOVERSION 1
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
