cmake_minimum_required(VERSION 3.15)
project(embed C CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(aotload 0.1 REQUIRED)

add_executable(story story.c)
target_link_libraries(story aotload::aotload)

add_executable(dynamics dynamics.cpp)
target_link_libraries(dynamics aotload::static)

include(CheckLanguage)
check_language(Fortran)
if(CMAKE_Fortran_COMPILER)
  enable_language(Fortran)
  add_executable(forces forces.f90)
  target_link_libraries(forces aotload::aotload)
endif()
