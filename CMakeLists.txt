cmake_minimum_required(VERSION 3.18)
project(stoker LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(STOKER_FLAGS -O3 -Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fopenmp-simd)

set(STOKER_SANITIZE "" CACHE STRING "The value of -fsanitize, for scripts/sanitize.sh")
if(STOKER_SANITIZE)
  list(APPEND STOKER_FLAGS -O1 -g1 -fno-omit-frame-pointer -fsanitize=${STOKER_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${STOKER_SANITIZE})
endif()

nanobind_add_module(_native NOMINSIZE
  csrc/module.cpp csrc/pool.cpp csrc/isa.cpp csrc/matmul.cpp csrc/attention.cpp csrc/rows.cpp csrc/norm_rope.cpp
  csrc/hyper_connections.cpp csrc/delta_net.cpp csrc/cache.cpp csrc/mailbox.cpp csrc/simulator.cpp csrc/repack.cpp
  csrc/dram.cpp csrc/file_rows.cpp csrc/ram_cache.cpp csrc/ram_cache_module.cpp)
target_compile_options(_native PRIVATE ${STOKER_FLAGS})
target_link_libraries(_native PRIVATE Threads::Threads)

# One source, built once per instruction set. csrc/isa.cpp picks among them at run time.
function(add_isa name)
  add_library(isa_${name} OBJECT csrc/isa/kernels.cpp csrc/isa/matmul.cpp)
  target_compile_definitions(isa_${name} PRIVATE
    STOKER_ISA=${name} STOKER_MATMUL=${name}_matmul STOKER_SIMD="simd_${name}.h")
  target_compile_options(isa_${name} PRIVATE ${STOKER_FLAGS} ${ARGN})
  target_link_libraries(_native PRIVATE isa_${name})
endfunction()

add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c -mbmi2)
  set(AVX512_FLAGS -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512bf16 -mavx512vbmi -mgfni
    -mfma -mf16c -mbmi2)
  add_isa(avx512 ${AVX512_FLAGS})

  # AMX adds one product to the AVX-512 build. A compiler from before 2021 goes without.
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mamx-bf16 HAS_AMX)
  if(HAS_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_library(isa_amx OBJECT csrc/isa/amx/matmul.cpp)
    target_compile_definitions(isa_amx PRIVATE STOKER_SIMD="simd_avx512.h")
    target_compile_options(isa_amx PRIVATE ${STOKER_FLAGS} ${AVX512_FLAGS} -mamx-tile -mamx-bf16)
    target_link_libraries(_native PRIVATE isa_amx)
    set_source_files_properties(csrc/isa.cpp PROPERTIES COMPILE_DEFINITIONS STOKER_AMX)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION stoker/kernels)
