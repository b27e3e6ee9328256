cmake_minimum_required(VERSION 3.18)
project(outrider LANGUAGES NONE)
include(platforms/requirements.cmake)

option(OUTRIDER_PYTHON "Build the Python module" ON)
option(OUTRIDER_TESTS "Build the kernel tests in tests/core" OFF)
option(OUTRIDER_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(OUTRIDER_EMULATE "Run every x86 path through SIMDe, whatever the processor" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
include(CheckCXXCompilerFlag)
find_package(Threads REQUIRED)

if(OUTRIDER_SANITIZE)
  add_compile_definitions(OUTRIDER_SANITIZE _GLIBCXX_ASSERTIONS)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow)
  add_compile_options(${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(${sanitizers})
endif()

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp csrc/ops/*.cpp)
list(FILTER sources EXCLUDE REGEX "/bindings[^/]*$")
add_library(engine STATIC ${sources} csrc/isa/portable.cpp)
target_include_directories(engine INTERFACE csrc)
target_link_libraries(engine PUBLIC Threads::Threads $<$<PLATFORM_ID:Windows>:api-ms-win-core-synch-l1-2-0>)
# A fused multiply-add appears only where the source says so: bit-identical rows depend on it.
target_compile_options(engine PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)

# Only these files get processor flags. Their kernels are chosen at run time.
function(add_instruction_set name)
  target_sources(engine PRIVATE csrc/isa/${name}.cpp)
  if(DEFINED OUTRIDER_${name}_FLAGS)  # by a toolchain that spells them differently
    set_source_files_properties(csrc/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${OUTRIDER_${name}_FLAGS}")
  elseif(NOT OUTRIDER_EMULATE)
    set_source_files_properties(csrc/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
  endif()
endfunction()

if(OUTRIDER_EMULATE OR CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  target_compile_definitions(engine PRIVATE OUTRIDER_X86 $<$<BOOL:${OUTRIDER_EMULATE}>:OUTRIDER_EMULATE>)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
                      -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)  # GCC 12 warns of its own headers
  check_cxx_compiler_flag(-mavxvnni has_avx_vnni)
  if(has_avx_vnni OR OUTRIDER_EMULATE)
    target_compile_definitions(engine PRIVATE OUTRIDER_HAS_AVX_VNNI)
    add_instruction_set(avx_vnni ${avx2} -mavxvnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_definitions(engine PRIVATE OUTRIDER_NEON)
  # GCC's first scheduling pass loads a whole block's operands at once, which spills registers.
  add_instruction_set(neon -march=armv8.2-a+dotprod $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_instruction_set(i8mm -march=armv8.2-a+dotprod+i8mm $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

if(OUTRIDER_PYTHON)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  if(NOT Python_FOUND)
    lacking("Python 3.11 or newer with its headers, and found no Python.h"
            "  Debian, Ubuntu:  sudo apt install python3-dev\n" "  Fedora, RHEL:    sudo dnf install python3-devel\n")
  endif()
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core STABLE_ABI NOSTRIP csrc/bindings.cpp csrc/bindings_recycle.cpp)
  target_link_libraries(_core PRIVATE engine)
  install(TARGETS _core LIBRARY DESTINATION outrider)
endif()

if(OUTRIDER_TESTS)
  add_subdirectory(tests/core)
endif()
