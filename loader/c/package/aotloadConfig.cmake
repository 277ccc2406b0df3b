# find_package(aotload) gives the targets aotload::aotload and aotload::static.
if(NOT TARGET aotload::aotload)
  get_filename_component(_aotload_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

  add_library(aotload::aotload SHARED IMPORTED)
  set_target_properties(aotload::aotload PROPERTIES
    IMPORTED_LOCATION "${_aotload_prefix}/lib/libaotload.so.@VERSION@"
    IMPORTED_SONAME libaotload.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_aotload_prefix}/include")

  add_library(aotload::static STATIC IMPORTED)
  set_target_properties(aotload::static PROPERTIES
    IMPORTED_LOCATION "${_aotload_prefix}/lib/libaotload.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_aotload_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m;rt;util")

  unset(_aotload_prefix)
endif()
