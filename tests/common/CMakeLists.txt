fargpu_test(common_test SOURCES split_test.cpp text_test.cpp USES fargpu_common)
fargpu_test(settings_test SOURCES settings_test.cpp USES fargpu_test_support)
target_compile_definitions(settings_test PRIVATE FARGPU_SETTINGS_MANUAL="${PROJECT_SOURCE_DIR}/docs/settings.md")
