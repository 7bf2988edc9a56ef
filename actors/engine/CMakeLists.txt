# The supervisor's rules need no CAF, and the simulation links them alone.
troupe_add_module(supervision SOURCES supervisor.cpp PUBLIC troupe::config)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/supervisor.cpp$")
troupe_add_module(engine SOURCES ${sources} PUBLIC troupe::protocol troupe::config
                  PRIVATE troupe::supervision troupe::tokenizer troupe::scheduler troupe::cache_manager
                          troupe::worker CAF::io CAF::openssl OpenSSL::SSL)

set(agreed_sources "")
foreach(folder protocol config kernels actors/worker)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${folder}/*.[ch]pp"
       "${PROJECT_SOURCE_DIR}/${folder}/*.cu" "${PROJECT_SOURCE_DIR}/${folder}/*.cuh")
  list(APPEND agreed_sources ${found})
endforeach()
set(script "${PROJECT_SOURCE_DIR}/config/cmake/WriteBuildId.cmake")
add_custom_command(
  OUTPUT build_id.cpp
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=build_id.cpp -DVERSION=${PROJECT_VERSION}
          "-DSOURCES=${agreed_sources}" -P "${script}"
  DEPENDS ${agreed_sources} "${script}"
  VERBATIM)
target_sources(troupe_engine PRIVATE build_id.cpp)
