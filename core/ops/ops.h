// The ops, each as a class that can be marked and as a function. Classes follow MindSpore, and
// functions NumPy and PyTorch. What each computes is declared once, under core/ops/, and
// docs/ops.md lists them.
#pragma once

#include "core/ops/assign.h"
#include "core/ops/elementwise.h"
#include "core/ops/experts.h"
#include "core/ops/images.h"
#include "core/ops/layers.h"
#include "core/ops/linalg.h"
#include "core/ops/products.h"
#include "core/ops/reductions.h"
#include "core/ops/scatters.h"
#include "core/ops/structure.h"
