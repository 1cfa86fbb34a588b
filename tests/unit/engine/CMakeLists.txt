fitd_unit_tests(engine kernels_cpu reference)
