package cli

import "github.com/bobbin-run/bobbin/localizer/cache"

var offlineCache = cache.Offline
