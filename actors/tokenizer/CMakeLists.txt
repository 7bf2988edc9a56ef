find_package(PCRE2 10.40 REQUIRED)
find_package(Utf8proc REQUIRED)

troupe_add_module(jinja SOURCES jinja/*.cpp PUBLIC troupe::config PRIVATE Utf8proc::Utf8proc)

# troupe::tokenizer_core is the plain classes; troupe::tokenizer adds the actors around them.
troupe_add_module(tokenizer_core
                  SOURCES text/*.cpp chat/*.cpp schema/*.cpp grammar/*.cpp request/*.cpp stream/*.cpp
                  PUBLIC troupe::jinja
                  PRIVATE troupe::xgrammar OpenSSL::Crypto PCRE2::8BIT Utf8proc::Utf8proc)
troupe_add_module(tokenizer SOURCES *.cpp
                  PUBLIC troupe::protocol troupe::config PRIVATE troupe::tokenizer_core)
