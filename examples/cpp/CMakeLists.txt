cmake_minimum_required(VERSION 3.21)
project(woqgemm_example LANGUAGES CXX)

find_package(woqgemm 0.1 REQUIRED)

add_executable(linear linear.cpp)
target_link_libraries(linear PRIVATE woqgemm::woqgemm)
