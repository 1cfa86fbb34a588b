add_executable(list_supported list_supported.c)
target_link_libraries(list_supported PRIVATE engine)

set(page ${PROJECT_SOURCE_DIR}/docs/supported.md)
add_custom_target(supported-page COMMAND list_supported > ${page})
add_test(NAME supported_page COMMAND sh -c [[
  "$0" | diff -u "$1" - || { echo "$1 is stale. Renew it: ./run build supported-page"; exit 1; }
]] $<TARGET_FILE:list_supported> ${page})
