# troupe::messages is the plain structs; troupe::protocol adds CAF and the actor interfaces.
troupe_add_module(messages SOURCES error.cpp wire.cpp inner/reply_parts.cpp)
troupe_add_module(protocol SOURCES type_ids.cpp PUBLIC troupe::messages CAF::core Threads::Threads)
target_compile_features(troupe_messages INTERFACE cxx_std_20)
target_compile_definitions(troupe_protocol PUBLIC TROUPE_FIRST_TYPE_ID=${TROUPE_FIRST_TYPE_ID})
