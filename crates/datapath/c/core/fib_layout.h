/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* For how long the mirror of Linux's routes holds, and what fib.h needs to do without it. */
#pragma once

#include <twinpath/engine.h>

#define FIB_TURNS 4096

enum fib_scope {
	FIB_ALL_TABLES,
	FIB_MAIN_TABLE, /* the host has policy rules, which are ignored */
	FIB_MIRRORED, /* they are left to Linux, and so is all that the mirror has no hop for */
};

struct fib_lease {
	u64 end_ns; /* the process keeps putting this off */
	u64 held_jiffy; /* the last in which XDP has found that it has not come */
	u64 scope;
	u64 unused[5];
	u32 ifindex[TP_MAX_PORTS]; /* by port */
	u32 turn[FIB_TURNS]; /* by a hash of the neighbour: when Linux last got a packet for it */
};
