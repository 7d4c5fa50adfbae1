add_subdirectory(planner)

find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  message(STATUS "No Google Benchmark: the microbenchmarks are left out")
  return()
endif()

add_executable(woq_microbench microbench.cpp)
target_compile_options(woq_microbench PRIVATE -Wall -Wextra)
target_link_libraries(woq_microbench PRIVATE woqgemm::woqgemm benchmark::benchmark)
