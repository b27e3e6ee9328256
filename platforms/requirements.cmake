# Enables C++, or says what this machine lacks and how to get it.

function(lacking what)
  message(FATAL_ERROR "outrider cannot be built: it needs ${what}.\n" ${ARGN}
                      "  A wheel needs no compiler: see docs/install.md.\n")
endfunction()

set(compilers
    "  Debian, Ubuntu:  sudo apt install g++\n"
    "  Fedora, RHEL:    sudo dnf install gcc-c++\n"
    "  macOS:           xcode-select --install\n"
    "  To choose among several compilers, set CXX.\n")

if(NOT DEFINED CMAKE_CXX_COMPILER)
  include(CheckLanguage)
  check_language(CXX)
  set(found "${CMAKE_CXX_COMPILER}")
  unset(CMAKE_CXX_COMPILER CACHE)  # The check keeps only the first word of CXX.
  unset(CMAKE_CXX_COMPILER)
  if(NOT found)
    lacking("a C++ compiler, and found none that works" ${compilers})
  endif()
endif()
enable_language(CXX)

set(compiler "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
# MSVC has no vector types, and GCC for Windows does not align the stack for the AVX registers that it spills.
if(WIN32 AND (MSVC OR NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang))
  lacking("Clang on Windows, and found ${compiler}" "  `pip install .` fetches one for the build.\n")
elseif(compiler MATCHES "^(GNU ([0-9]|10)|(Apple)?Clang ([0-9]|1[0-4]))\\.")
  lacking("GCC 11, Clang 15, Xcode 15 or newer, and found ${compiler}" ${compilers})
endif()
