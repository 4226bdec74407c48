package jobfile

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

type placeholderKind int

const (
	indexPlaceholder placeholderKind = iota
	itemPlaceholder
	paramPlaceholder
)

type placeholder struct {
	kind  placeholderKind
	width int
	param string
}

// cutPlaceholder splits text around its first placeholder. ${item} is none: it is a shell's variable.
func cutPlaceholder(text string) (before string, p placeholder, after string, found bool) {
	for from := 0; ; {
		end := strings.IndexByte(text[from:], '}')
		if end < 0 {
			return text, p, "", false
		}
		end += from
		if start := strings.LastIndexByte(text[from:end], '{'); start >= 0 && !strings.HasSuffix(text[:from+start], "$") {
			if p, found = parsePlaceholder(text[from+start+1 : end]); found {
				return text[:from+start], p, text[end+1:], true
			}
		}
		from = end + 1
	}
}

func parsePlaceholder(inside string) (placeholder, bool) {
	if name, ok := strings.CutPrefix(inside, "param."); ok {
		return placeholder{kind: paramPlaceholder, param: name}, isName(name, "_-")
	}
	if format, ok := strings.CutPrefix(inside, "index:"); ok {
		width, err := strconv.ParseUint(strings.TrimSuffix(format, "d"), 10, 6)
		return placeholder{kind: indexPlaceholder, width: int(width)}, err == nil
	}
	if inside == "item" {
		return placeholder{kind: itemPlaceholder}, true
	}
	return placeholder{kind: indexPlaceholder}, inside == "index"
}

// isName reports whether text is made of ASCII letters, digits and the given marks.
func isName(text, marks string) bool {
	return text != "" && !strings.ContainsFunc(text, func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune(marks, r)
	})
}

func hasPlaceholder(text string) bool {
	_, _, _, found := cutPlaceholder(text)
	return found
}

// perTask reports whether text differs from task to task.
func perTask(text string) bool {
	for {
		_, p, after, found := cutPlaceholder(text)
		if !found || p.kind != paramPlaceholder {
			return found
		}
		text = after
	}
}

// values are what the placeholders stand for in one task.
type values struct {
	params  map[string]string
	index   int
	item    string
	hasItem bool
}

func valuesOf(spec *v1.JobSpec, stage *v1.StageSpec, index int) values {
	v := values{params: spec.GetParams(), index: index}
	if items := stage.GetItems(); index >= 0 && index < len(items) {
		v.item, v.hasItem = items[index], true
	}
	return v
}

// replace never looks at what it has put in.
func (v values) replace(text string) (string, error) {
	var out strings.Builder
	for {
		before, p, after, found := cutPlaceholder(text)
		if !found && out.Len() == 0 {
			return text, nil
		}
		out.WriteString(before)
		if !found {
			return out.String(), nil
		}
		value, err := v.of(p)
		if err != nil {
			return "", err
		}
		if out.WriteString(value); out.Len() > MaxArgument {
			return "", fmt.Errorf("with its placeholders replaced, a value is longer than the limit of %d bytes", MaxArgument)
		}
		text = after
	}
}

func (v values) of(p placeholder) (string, error) {
	switch p.kind {
	case indexPlaceholder:
		return fmt.Sprintf("%0*d", p.width, v.index), nil
	case itemPlaceholder:
		if !v.hasItem {
			return "", errors.New("{item} stands for nothing here: give the stage items, or use --each-line")
		}
		return v.item, nil
	}
	value, given := v.params[p.param]
	if !given {
		return "", missingParam(p.param, v.params)
	}
	return value, nil
}

func missingParam(name string, params map[string]string) error {
	return fmt.Errorf("parameter %.60q has no value: give it with --param %.60[1]s=VALUE%s",
		name, suggest(name, slices.Sorted(maps.Keys(params))))
}
