add_executable(bench_serving_load EXCLUDE_FROM_ALL load.c)
target_link_libraries(bench_serving_load PRIVATE fitd_client)
target_include_directories(bench_serving_load PRIVATE ${PROJECT_SOURCE_DIR})
set_target_properties(bench_serving_load PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
