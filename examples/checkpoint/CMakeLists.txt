cmake_minimum_required(VERSION 3.21)
project(woqgemm_checkpoint_example LANGUAGES CXX)

find_package(woqgemm 0.1 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)

add_executable(layer layer.cpp)
target_link_libraries(layer PRIVATE woqgemm::woqgemm nlohmann_json::nlohmann_json)
