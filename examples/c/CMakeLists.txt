cmake_minimum_required(VERSION 3.21)
project(woqgemm_c_example LANGUAGES C)

find_package(woqgemm 0.1 REQUIRED)

add_executable(linear linear.c)
target_link_libraries(linear PRIVATE woqgemm::woqgemm)

# The same program, with woqgemm inside it.
add_executable(linear_static linear.c)
target_link_libraries(linear_static PRIVATE woqgemm::woqgemm_static)
