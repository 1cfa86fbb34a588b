fitd_library(common .)
target_link_libraries(common PUBLIC Threads::Threads m)
