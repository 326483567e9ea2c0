add_library(tensorbus_base STATIC)
add_sources(tensorbus_base .)
target_include_directories(tensorbus_base PUBLIC include)
# Only for quoted includes, so that a file of ours can never hide a system header.
target_compile_options(tensorbus_base PUBLIC "-iquote${PROJECT_SOURCE_DIR}")
target_link_libraries(tensorbus_base PUBLIC Boost::headers fmt::fmt Threads::Threads)
