// All that a mixture of experts launches.
#pragma once

#include "launch/moe_sum.h"
#include "launch/routing.h"
