/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What engines/sampler.c hands to the control code. */
#pragma once

#include <twinpath/types.h>

/* One packet in this many is looked at. */
#define TP_FLOW_SAMPLE_EVERY 32
/* The latest this many samples are kept. */
#define TP_FLOW_SAMPLES 2048

struct tp_flow_sample {
	struct tp_flow flow; /* as it leaves */
	u64 cpu;
};
