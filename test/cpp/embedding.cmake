# What only the installed libraries have: the epilogue and the C interface.
add_executable(embedding_tests c_interface_test.cpp epilogue_test.cpp)
target_compile_options(embedding_tests PRIVATE -O1)
target_compile_definitions(embedding_tests PRIVATE WOQ_HEADERS="${PROJECT_SOURCE_DIR}/csrc/include/woq")
target_link_libraries(embedding_tests PRIVATE woq_test_support woqgemm_static GTest::gtest_main)
foreach(isa portable avx2 amx)
  add_test(NAME embedding_up_to_${isa} COMMAND embedding_tests --gtest_brief=1)
  set_tests_properties(embedding_up_to_${isa} PROPERTIES
    ENVIRONMENT "WOQGEMM_ISA=${isa};OMP_WAIT_POLICY=passive")
endforeach()

add_test(NAME subproject COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR}
  -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/subproject -DCXX=${CMAKE_CXX_COMPILER}
  -DPYTHON=${Python_EXECUTABLE} -P ${CMAKE_CURRENT_SOURCE_DIR}/subproject.cmake)

add_test(NAME old_compiler COMMAND ${CMAKE_COMMAND} -DCMAKE_CXX_COMPILER_ID=GNU
  -DCMAKE_CXX_COMPILER_VERSION=10.5 -P ${PROJECT_SOURCE_DIR}/cmake/check_compiler.cmake)
set_tests_properties(old_compiler PROPERTIES PASS_REGULAR_EXPRESSION "GNU 10.5; woqgemm needs GCC 11")
