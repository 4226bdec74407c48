// Package containerinit takes over the program that imports it when libcontainer runs that program
// as a container's first process. As a package of its own it does so before most of those that only
// the resident process needs are initialized. It stores nothing.
package containerinit

/*
#include <stdlib.h>
#include <sys/prctl.h>

static int slack;

// Go's monitor thread wakes every 20 microseconds while the process makes system calls, which is
// all that this one does. The threads that start from here on sleep for longer.
__attribute__((constructor)) static void slacken_timers(void) {
	if (getenv("_LIBCONTAINER_INITPIPE") && (slack = prctl(PR_GET_TIMERSLACK)) > 0)
		prctl(PR_SET_TIMERSLACK, 2000000UL);
}

static void restore_timers(void) {
	if (slack > 0)
		prctl(PR_SET_TIMERSLACK, (unsigned long)slack);
}
*/
import "C"

import (
	"os"

	"github.com/opencontainers/runc/libcontainer"
	_ "github.com/opencontainers/runc/libcontainer/nsenter" // enters the namespaces before Go starts
)

func init() {
	if len(os.Args) > 1 && os.Args[1] == "init" {
		C.restore_timers() // for this thread, which becomes the container's program
		libcontainer.Init()
	}
}
