# Builds with the Clang in PyPI's ziglang package, which has its own headers and libraries for each system.
# OUTRIDER_TARGET is windows, the default, or macos.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES OUTRIDER_TARGET Python_EXECUTABLE)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import pathlib, ziglang; print(pathlib.Path(ziglang.__file__).parent.as_posix())"
  OUTPUT_VARIABLE zig OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT zig)
  message(FATAL_ERROR "This build takes its compiler from the ziglang package, which is missing: pip install ziglang")
endif()
string(APPEND zig /zig)
if(CMAKE_HOST_WIN32)
  string(APPEND zig .exe)
endif()

# With no target, zig would use all that the building machine's processor has, in every file.
if(OUTRIDER_TARGET STREQUAL macos)
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_SYSTEM_PROCESSOR arm64)
  set(CMAKE_CXX_COMPILER "${zig}" c++ -target aarch64-macos.13.0 -s)
  set(OUTRIDER_neon_FLAGS -mcpu=apple_m1)
  set(OUTRIDER_i8mm_FLAGS -mcpu=apple_m1+i8mm)
  set(CMAKE_INSTALL_NAME_TOOL true)  # CMake insists on one, and nothing here needs it.
  set(CMAKE_USER_MAKE_RULES_OVERRIDE_CXX "${CMAKE_CURRENT_LIST_DIR}/zig_macos.cmake")
else()
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
  set(CMAKE_CXX_COMPILER "${zig}" c++ -target x86_64-windows-gnu)
  set(OUTRIDER_avx512_FLAGS -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mevex512)
endif()
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "\"${zig}\" ar rcs <TARGET> <OBJECTS>")
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
