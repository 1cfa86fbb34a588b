fitd_unit_tests(engine)
