pkg_check_modules(sqlite REQUIRED IMPORTED_TARGET sqlite3)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd)
pkg_check_modules(libpng REQUIRED IMPORTED_TARGET libpng)
pkg_check_modules(libcrypto REQUIRED IMPORTED_TARGET libcrypto)

# Reflection serves the API's descriptors, comments included, and reads them with protobuf-c.
set(api ${PROJECT_SOURCE_DIR}/api)
file(GLOB_RECURSE protos CONFIGURE_DEPENDS ${api}/*.proto)
set(descriptors ${CMAKE_CURRENT_BINARY_DIR}/descriptors.binpb)
add_custom_command(OUTPUT ${descriptors}
  COMMAND ${PROTOC} -I${api} --include_imports --include_source_info -o${descriptors} ${protos}
  DEPENDS ${protos})
add_custom_command(OUTPUT google/protobuf/descriptor.pb-c.c google/protobuf/descriptor.pb-c.h
  COMMAND ${PROTOC} --plugin=${PROTOC_GEN_C} --c_out=. google/protobuf/descriptor.proto)
add_custom_command(OUTPUT tfevents.pb-c.c tfevents.pb-c.h
  COMMAND ${PROTOC} --plugin=${PROTOC_GEN_C} --c_out=. -I${CMAKE_CURRENT_SOURCE_DIR}/monitor
    tfevents.proto
  DEPENDS monitor/tfevents.proto)
set_source_files_properties(services/reflection.c PROPERTIES
  OBJECT_DEPENDS ${descriptors} COMPILE_DEFINITIONS DESCRIPTORS_PATH="${descriptors}")

fitd_library(rpc access rpc)
target_link_libraries(rpc PUBLIC common api PRIVATE PkgConfig::grpc PkgConfig::libcrypto)

file(GLOB sources CONFIGURE_DEPENDS *.c jobs/*.c monitor/*.c services/*.c serving/*.c
  store/*.c)
add_executable(fitd ${sources} ${CMAKE_CURRENT_BINARY_DIR}/google/protobuf/descriptor.pb-c.c
  ${CMAKE_CURRENT_BINARY_DIR}/tfevents.pb-c.c)
target_include_directories(fitd SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(fitd PRIVATE
  rpc engine selftest kernels_cpu kernels_cuda PkgConfig::sqlite PkgConfig::libcrypto
  PkgConfig::microhttpd PkgConfig::libpng)
add_subdirectory(worker)
