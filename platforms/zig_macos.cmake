# zig's linker cannot read nanobind's list of Python's symbols, so it leaves all that it cannot find to the loader.
set(CMAKE_CXX_CREATE_SHARED_MODULE
    "<CMAKE_CXX_COMPILER> <LANGUAGE_COMPILE_FLAGS> -shared -Wl,-undefined,dynamic_lookup -o <TARGET> <OBJECTS> <LINK_LIBRARIES>")
