// The whole public API. Anything in a namespace called `internal` is not part of it.
#pragma once

#include "core/graph.h"
#include "core/graph_file.h"
#include "core/index.h"
#include "core/ops.h"
#include "core/optim.h"
#include "launcher/job.h"
#include "models/language_model.h"
#include "models/lora.h"
#include "models/parallel.h"
#include "parallel/plan.h"
#include "runtime/dataset.h"
#include "runtime/verify.h"
