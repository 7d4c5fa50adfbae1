# What measure.py needs of the library's insides.
add_library(woq_planner_shim MODULE EXCLUDE_FROM_ALL shim.cpp)
target_link_libraries(woq_planner_shim PRIVATE woq_core)
