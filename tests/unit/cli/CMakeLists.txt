fitd_unit_tests(common)
target_sources(test_npy PRIVATE ${PROJECT_SOURCE_DIR}/clients/cli/npy.c)
