// The server reads JSON as the engine does.
#pragma once

#include "troupe/config/support/json.hpp"
