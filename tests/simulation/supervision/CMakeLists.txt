troupe_add_test(supervision LIBRARIES troupe::fake_model troupe::supervision)

# The same test, with a supervisor that takes an earlier generation's answers for the present one's.
set(original "${PROJECT_SOURCE_DIR}/actors/engine/supervisor.cpp")
add_custom_command(
  OUTPUT stale_answer.cpp
  COMMAND "${CMAKE_COMMAND}" -DFAULT=stale_answer "-DORIGINAL=${original}"
          "-Dstale_answer_old=news.generation != generation_"
          "-Dstale_answer_new=news.generation != generation_ && news.what != pool_ready"
          -P "${CMAKE_CURRENT_SOURCE_DIR}/../planted_faults.cmake"
  DEPENDS "${original}"
  VERBATIM)
add_executable(supervision_with_stale_answer stale_answer.cpp $<TARGET_OBJECTS:supervision_test>)
add_dependencies(supervision_with_stale_answer supervision_test)
target_link_libraries(supervision_with_stale_answer PRIVATE
                      troupe::test_support troupe::fake_model troupe::supervision)
add_test(NAME supervision_with_stale_answer COMMAND supervision_with_stale_answer)
set_tests_properties(supervision_with_stale_answer PROPERTIES
                     PASS_REGULAR_EXPRESSION "seed [0-9]+ failed")
