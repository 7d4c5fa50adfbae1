# The executor of recorded programs, and its steps. The operators and the tests are its users.
add_library(woq_program STATIC
  attention.cpp critical_path.cpp executor.cpp experts.cpp loop.cpp parse.cpp product.cpp
  stages.cpp top.cpp)
target_link_libraries(woq_program PUBLIC woq_core)

# Compiles the kernels once more, into the table `isa`_stages. More arguments are compiler flags.
function(woq_add_program_stages isa lanes)
  add_library(woq_program_${isa} OBJECT stages_unit.cpp)
  target_link_libraries(woq_program_${isa} PRIVATE woq_core)
  target_compile_definitions(woq_program_${isa} PRIVATE WOQ_STAGES=${isa}_stages WOQ_LANES=${lanes})
  target_compile_options(woq_program_${isa} PRIVATE ${ARGN})
  target_sources(woq_program PRIVATE $<TARGET_OBJECTS:woq_program_${isa}>)
endfunction()

woq_add_program_stages(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  woq_add_program_stages(avx2 8 ${avx2})
  woq_add_program_stages(avx512 16 ${avx512})
  woq_add_program_stages(avx512_bf16 16 ${avx512} -mavx512bf16 -DWOQ_BF16_DOT)
endif()
