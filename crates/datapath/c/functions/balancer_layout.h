/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the control code gives balancer.c. */
#pragma once

#include "session_layout.h"

#define BALANCER_MAGLEV_SIZE 65537
/* A service is in one of this many slots from where its hash points. */
#define BALANCER_SERVICE_PROBES 4
#define BALANCER_NO_BACKENDS 0xffffffff

struct balancer_settings {
	struct tp_seed service_seed;
	struct tp_seed maglev_seed; /* the same on every machine */
	struct session_timeouts timeouts;
	u64 service_slots;
};

struct balancer_service {
	struct tp_flow key; /* without a source; all zero in an empty slot */
	u32 maglev; /* where its table begins, in choices; or BALANCER_NO_BACKENDS */
	u32 first_backend;
};

/* Backends, counted from the service's first. */
struct balancer_choices {
	u16 backend[4];
};

struct balancer_backend {
	struct tp_addr address;
	u64 port_be;
};
