package main

import (
	"fmt"
	"io"
	"time"
)

// row is one line of the table. Its ratio and its goal may be empty.
type row struct {
	work, ours, peer, ratio, goal string
	met                           bool
}

func (b *bench) report(rows ...row) { b.rows = append(b.rows, rows...) }

// speedup compares two times. The goal is how many times as fast ours should be, or zero.
func speedup(work string, ours, peer time.Duration, peerName string, goal float64) row {
	ratio := peer.Seconds() / ours.Seconds()
	r := row{work: work, ours: seconds(ours), peer: peerName + ": " + seconds(peer), ratio: fmt.Sprintf("%.2fx as fast", ratio)}
	if goal > 0 {
		r.goal, r.met = fmt.Sprintf("%gx", goal), ratio >= goal
	}
	return r
}

// growth compares two amounts. The goal is how many times the peer's ours may be, or zero.
func growth(work string, ours, peer float64, unit, peerName string, goal float64) row {
	r := row{
		work: work, ours: fmt.Sprintf("%.4g %s", ours, unit), peer: fmt.Sprintf("%s: %.4g %s", peerName, peer, unit),
		ratio: fmt.Sprintf("%.2fx as much", ours/peer),
	}
	if goal > 0 {
		r.goal, r.met = fmt.Sprintf("at most %gx", goal), ours <= peer*goal
	}
	return r
}

func seconds(d time.Duration) string {
	if d < time.Second {
		return fmt.Sprintf("%d ms", d.Milliseconds())
	}
	return fmt.Sprintf("%.2f s", d.Seconds())
}

func printTable(out io.Writer, rows []row) {
	if len(rows) == 0 {
		return
	}
	fmt.Fprintln(out, "| work | Bobbin | peer | ratio | goal | met |\n| --- | --- | --- | --- | --- | --- |")
	for _, r := range rows {
		verdict := ""
		if r.met {
			verdict = "yes"
		} else if r.goal != "" {
			verdict = "**no**"
		}
		fmt.Fprintf(out, "| %s | %s | %s | %s | %s | %s |\n", r.work, r.ours, r.peer, r.ratio, r.goal, verdict)
	}
}
