# The messages of every .proto file as protobuf-c code: #include "fitd/v1/job.pb-c.h".
pkg_check_modules(protobuf_c REQUIRED IMPORTED_TARGET GLOBAL libprotobuf-c)
pkg_check_modules(grpc REQUIRED IMPORTED_TARGET GLOBAL grpc)
find_program(PROTOC protoc REQUIRED)
find_program(PROTOC_GEN_C protoc-gen-c REQUIRED)

file(GLOB_RECURSE protos RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.proto)
set(compiled ${protos} google/protobuf/timestamp.proto)
list(TRANSFORM compiled REPLACE "\\.proto$" ".pb-c.c" OUTPUT_VARIABLE sources)
list(TRANSFORM compiled REPLACE "\\.proto$" ".pb-c.h" OUTPUT_VARIABLE headers)
add_custom_command(OUTPUT ${sources} ${headers}
  COMMAND ${PROTOC} --plugin=${PROTOC_GEN_C} --c_out=. -I${CMAKE_CURRENT_SOURCE_DIR} ${compiled}
  DEPENDS ${protos})

add_library(api STATIC ${sources})
target_include_directories(api SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(api PUBLIC PkgConfig::protobuf_c)
