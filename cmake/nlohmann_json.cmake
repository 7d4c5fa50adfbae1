# nlohmann/json reads the tuning table. It is only headers, and no public header includes it.
find_path(WOQ_JSON_INCLUDE_DIR nlohmann/json.hpp)
if(NOT WOQ_JSON_INCLUDE_DIR)
  message(STATUS "nlohmann/json is not installed: pip is fetching it into the build folder")
  execute_process(COMMAND ${Python_EXECUTABLE} -m pip install --quiet --no-deps --only-binary :all:
    --target ${PROJECT_BINARY_DIR}/packages nlohmann-json==3.12.0 RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "woqgemm needs nlohmann/json. Install it (Debian: nlohmann-json3-dev), or "
                        "set WOQ_JSON_INCLUDE_DIR to the folder that has nlohmann/json.hpp.")
  endif()
  set_property(CACHE WOQ_JSON_INCLUDE_DIR PROPERTY VALUE
    ${PROJECT_BINARY_DIR}/packages/nlohmann_json/include)
endif()
