package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/bobbin-run/bobbin/api/jobfile"
	"github.com/bobbin-run/bobbin/e2e/browser"
	"github.com/bobbin-run/bobbin/e2e/load"
)

// view is a page, and a selector that matches once it shows what was asked for.
type view struct{ name, page, shows string }

func views(job, stage string, index int) []view {
	attempt := fmt.Sprintf("attempt%s_%s_%06d_0", strings.TrimPrefix(job, "job"), stage, index)
	return []view{
		{"job", "job?id=" + job, "#timeline rect"},
		{"attempt", "attempt?id=" + attempt, ".log:not(:empty)"},
		{"jobs", "jobs", "#jobs td"},
		{"cluster", "", "#nodes td"},
		{"cache", "cache", "#entries td"},
	}
}

func (b *bench) dashboard() error {
	tab, stop, err := browser.Start(b.ctx)
	if err != nil {
		return err
	}
	defer stop()
	if err := b.smallDashboard(tab); err != nil {
		return err
	}
	return b.largeDashboard(tab)
}

func (b *bench) startUI(config string) (link string, err error) {
	ui, err := browser.StartUI(b.bin, config)
	if err != nil {
		return "", err
	}
	b.atEnd(ui.Stop)
	return ui.Link, nil
}

func (b *bench) smallDashboard(tab context.Context) error {
	c, err := b.startCluster()
	if err != nil {
		return err
	}
	link, err := b.startUI(c.Config())
	if err != nil {
		return err
	}
	logBytes := b.size.largeFile / 4
	for _, job := range []struct {
		what     string
		args     []string
		from, to int
	}{
		{"16 tasks on one node", []string{"--tasks=16", "--file=/bin/true", "--", "echo", "hello"}, 0, 5},
		{fmt.Sprintf("a log of %d MiB", logBytes>>20), []string{"--", "sh", "-c", fmt.Sprint("yes a line of a log | head -c ", logBytes)}, 1, 2},
	} {
		printed, err := c.bobbin(append([]string{"run", "--detach"}, job.args...)...)
		if err != nil {
			return err
		}
		id := strings.TrimSpace(printed)
		if _, err := c.bobbin("wait", id); err != nil {
			return err
		}
		if err := cmp.Or(c.awaitIdle(), b.timeViews(tab, link, job.what, b.runs, views(id, jobfile.DefaultStage, 0)[job.from:job.to]...)); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) largeDashboard(tab context.Context) error {
	l, err := b.startLoaded(b.size.agents)
	if err != nil {
		return err
	}
	link, err := b.startUI(l.manager.Config)
	if err != nil {
		return err
	}
	tasks := b.size.agents * 20
	job, err := l.manager.Submit(b.ctx, tasks, "sleep", fmt.Sprint(steadyTask.Seconds()))
	if err != nil {
		return err
	}
	what, all := fmt.Sprintf("%d tasks on %d simulated agents", tasks, b.size.agents), views(job, jobfile.DefaultStage, tasks-1)
	// These tasks print nothing.
	all[1].shows = "#phases rect"
	if err := l.awaitLaunches(tasks - b.size.agents*load.CPUs); err != nil {
		return err
	}
	if err := b.timeViews(tab, link, what+", while they run", b.runs, all[0]); err != nil {
		return err
	}
	if err := l.fleet.CheckRanOnce(b.ctx, job); err != nil {
		return err
	}
	if err := b.timeViews(tab, link, what, b.runs, all...); err != nil {
		return err
	}
	if err := cmp.Or(l.manager.Crash(b.ctx), l.fleet.AwaitReady(b.ctx, time.Time{})); err != nil {
		return err
	}
	return b.timeViews(tab, link, what+", first read from the store (one run)", 1, all[0])
}

// timeViews reports the time from opening each page until Chromium has drawn it.
func (b *bench) timeViews(tab context.Context, link, what string, runs int, views ...view) error {
	const script = `new Promise((done, fail) => {
		const look = () => document.querySelector(%q)
			? setTimeout(() => done([performance.now(), performance.getEntriesByType("navigation")[0].responseEnd]))
			: performance.now() > 60000 ? fail(new Error(document.body.innerText)) : requestAnimationFrame(look);
		requestAnimationFrame(look);
	})`
	for _, v := range views {
		var drawn, answered []time.Duration
		for range runs {
			if err := chromedp.Do(tab, chromedp.Navigate(link+v.page)); err != nil {
				return err
			}
			millis, err := chromedp.Run(tab, chromedp.Evaluate[[2]float64](fmt.Sprintf(script, v.shows), chromedp.EvalAwaitPromise))
			if err != nil {
				return fmt.Errorf("the %s page: %w", v.name, err)
			}
			drawn, answered = append(drawn, time.Duration(millis[0]*1e6)), append(answered, time.Duration(millis[1]*1e6))
		}
		b.report(row{
			work: fmt.Sprintf("the %s page, with %s", v.name, what),
			ours: fmt.Sprintf("drawn in %s, answered in %s", seconds(median(drawn)), seconds(median(answered))),
		})
	}
	// An open page would go on asking.
	return chromedp.Do(tab, chromedp.Navigate("about:blank"))
}
