package chaos

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bobbin-run/bobbin/e2e/harness"
)

// witness hears from every task that starts, by a way that Bobbin has no part in. It listens on
// each node's own host, so no partition comes between.
type witness struct {
	// env tells tasks where it listens.
	env map[string]string

	mutex  sync.Mutex
	starts map[string]start
	twice  error
}

// start is what one attempt saw, and the number that it was given. No two starts get the same
// number, so a task's output differs each time that it runs.
type start struct {
	stamps []string
	number int
}

func newWitness() *witness { return &witness{env: map[string]string{}, starts: map[string]start{}} }

func (w *witness) listen(t *testing.T, host *harness.Host) error {
	listener, err := host.Listen(7000)
	if err != nil {
		return err
	}
	t.Cleanup(func() { listener.Close() })
	w.env["WITNESS_"+strings.TrimPrefix(host.Name, "node-")] = "/dev/tcp/" + host.IP + "/7000"
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go w.hear(t.Context(), conn)
		}
	}()
	return nil
}

// hear reads "ATTEMPT STAMP...", and lets the task wait for its number, which costs no CPU.
func (w *witness) hear(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	line, err := bufio.NewReader(conn).ReadString('\n')
	if err != nil {
		return // it was killed
	}
	words := strings.Fields(line)
	number := w.note(words[0], words[1:])
	random, longest := stream("durations", number), 100*time.Millisecond
	if random.IntN(10) == 0 {
		longest = 1500 * time.Millisecond
	}
	pause(ctx, between(random, 0, longest))
	_, _ = io.WriteString(conn, fmt.Sprintln(number)) // it may have been killed
}

func (w *witness) note(attempt string, stamps []string) (number int) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if _, again := w.starts[attempt]; again {
		w.twice = errors.Join(w.twice, fmt.Errorf("%s was started twice", attempt))
	}
	w.starts[attempt] = start{stamps, len(w.starts)}
	return w.starts[attempt].number
}

func (w *witness) startOf(attempt string) (start, bool) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	s, started := w.starts[attempt]
	return s, started
}

func (w *witness) count() int {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	return len(w.starts)
}

func (w *witness) complaint() error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	return w.twice
}
