# troupe::prefix_cache is the logic, without CAF; troupe::cache_manager is the actor around it.
file(GLOB logic CONFIGURE_DEPENDS *.cpp)
list(FILTER logic EXCLUDE REGEX "_actor\\.cpp$")
troupe_add_module(prefix_cache SOURCES ${logic} PUBLIC troupe::messages troupe::config)
troupe_add_module(cache_manager SOURCES *_actor.cpp PUBLIC troupe::prefix_cache troupe::protocol)

if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(replay)
endif()
