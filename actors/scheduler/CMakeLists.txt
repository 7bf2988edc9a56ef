# troupe::scheduling is the logic, without CAF; troupe::scheduler is the actor around it.
file(GLOB logic CONFIGURE_DEPENDS *.cpp drafting/*.cpp)
list(FILTER logic EXCLUDE REGEX "_actor\\.cpp$")
troupe_add_module(scheduling SOURCES ${logic} PUBLIC troupe::messages troupe::config)
troupe_add_module(scheduler SOURCES *_actor.cpp PUBLIC troupe::scheduling troupe::protocol)
