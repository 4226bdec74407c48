package chaos

import (
	"archive/tar"
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/bobbin-run/bobbin/e2e/harness"
)

// sources are named for the visibility that jobs give them.
var sources = []string{"public", "private", "application"}

// origin serves each source as an archive whose first and last files say "READER:VERSION".
// The private one has one URL and one ETag for all users, but names the one who fetched it.
type origin struct {
	url string
	// While flaky is set, most answers are refused, cut short or stalled.
	flaky    atomic.Bool
	requests atomic.Int64

	mutex    sync.Mutex
	versions map[string]int
}

func startOrigin(t *testing.T, host *harness.Host) (*origin, error) {
	listener, err := host.Listen(80)
	if err != nil {
		return nil, err
	}
	o := &origin{url: "http://" + host.IP + "/", versions: map[string]int{}}
	server := &http.Server{Handler: o}
	go func() { _ = server.Serve(listener) }() // ends with Close
	t.Cleanup(func() { server.Close() })
	return o, nil
}

func (o *origin) change(source string) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	o.versions[source]++
}

func (o *origin) current() map[string]int {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	return maps.Clone(o.versions)
}

func (o *origin) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	source, _, _ := strings.Cut(request.URL.Path[1:], "/")
	version := o.current()[source]
	reader := cmp.Or(strings.TrimPrefix(request.Header.Get("Authorization"), "Bearer "), "anyone")
	// Every download takes long enough for faults to meet it.
	body := &halting{ResponseWriter: w, halt: func() { pause(request.Context(), 50*time.Millisecond) }}
	if o.flaky.Load() {
		switch o.requests.Add(1) % 4 {
		case 0:
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		case 1:
			body.halt = func() { panic(http.ErrAbortHandler) }
		case 2:
			body.halt = func() { pause(request.Context(), time.Second) }
		}
	}
	w.Header().Set("ETag", fmt.Sprintf(`"%d"`, version))
	http.ServeContent(body, request, "a.tar", time.Time{}, bytes.NewReader(archive(fmt.Sprint(reader, ":", version, "\n"))))
}

func archive(stamp string) []byte {
	var packed bytes.Buffer
	files := tar.NewWriter(&packed)
	for _, file := range [][2]string{{"first", stamp}, {"filling", strings.Repeat(".", 100_000)}, {"last", stamp}} {
		// Writes to memory do not fail.
		_ = files.WriteHeader(&tar.Header{Name: file[0], Mode: 0o644, Size: int64(len(file[1]))})
		_, _ = files.Write([]byte(file[1]))
	}
	files.Close()
	return packed.Bytes()
}

// halting calls halt once the first part of a body is on its way.
type halting struct {
	http.ResponseWriter
	halt func()
	once sync.Once
}

func (h *halting) Write(data []byte) (int, error) {
	n, err := h.ResponseWriter.Write(data)
	h.once.Do(func() {
		h.ResponseWriter.(http.Flusher).Flush()
		h.halt()
	})
	return n, err
}
