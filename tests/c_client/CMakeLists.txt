# Run by tests/system/test_c_client.py. It sees only the public header.
add_executable(c_client_tour tour.c)
target_link_libraries(c_client_tour PRIVATE fitd_client PkgConfig::cmocka m)
set_target_properties(c_client_tour PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/unit)
