# A user's project. `run` copies it out of the checkout, with two of the examples.
cmake_minimum_required(VERSION 3.16)
project(user_of_tensorbus LANGUAGES CXX)

find_package(tensorbus 0.2 REQUIRED)

foreach(program producer consumer)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE tensorbus::client)
endforeach()
