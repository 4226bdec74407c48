package jobfile

import (
	"fmt"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v4"
)

// reader walks a job file's nodes, and remembers where each key stood.
type reader struct {
	places map[field]place
	// inherited leads from a stage's field to the default at the top that filled it.
	inherited map[field]field
	// spent counts what was read, since aliases can make a small file stand for a huge job.
	spent int
}

type place struct {
	line  int
	value *yaml.Node
}

func (r *reader) errorf(node *yaml.Node, at field, format string, args ...any) error {
	return &Error{Path: string(at), Line: node.Line, Message: fmt.Sprintf(format, args...)}
}

func (r *reader) spend(bytes int) error {
	if r.spent += bytes; r.spent > MaxSpecBytes {
		return tooLarge()
	}
	return nil
}

func follow(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func (r *reader) text(node *yaml.Node, at field) (string, error) {
	switch {
	case node.Kind == yaml.ScalarNode && strings.HasPrefix(node.Tag, "!") && !strings.HasPrefix(node.Tag, "!!"):
		return "", r.errorf(node, at, "YAML takes a leading ! for a tag, and drops it: put quotes around the value")
	case node.Kind == yaml.ScalarNode:
		return node.Value, r.spend(len(node.Value) + 1)
	case node.Kind == yaml.MappingNode && len(node.Content) == 2 && node.Content[1].Value == "":
		// YAML reads an unquoted {index} as a mapping, which nobody means.
		if _, ok := parsePlaceholder(node.Content[0].Value); ok && node.Style&yaml.FlowStyle != 0 {
			typed := "{" + node.Content[0].Value + "}"
			return typed, r.spend(len(typed))
		}
	}
	return "", r.errorf(node, at, "%s: expected a single value; put quotes around text that has braces, brackets or \": \" in it", at.last())
}

// eachPair visits a mapping's keys in order, and then those that it takes in with <<.
func (r *reader) eachPair(node *yaml.Node, at field, visit func(name string, value *yaml.Node) error) error {
	seen := map[string]bool{}
	for pending := []*yaml.Node{node}; len(pending) > 0; {
		mapping := follow(pending[0])
		if mapping.Kind != yaml.MappingNode {
			return r.errorf(mapping, at, "%s must be a mapping: write each entry as KEY: VALUE", at.last())
		}
		merged, err := r.visitPairs(mapping, at, seen, visit)
		if err != nil {
			return err
		}
		pending = append(merged, pending[1:]...)
		// This also ends a mapping that takes itself in.
		if err := r.spend(pairCost * (1 + len(pending))); err != nil {
			return err
		}
	}
	return nil
}

// pairCost is about what a key takes in a spec.
const pairCost = 16

func (r *reader) visitPairs(mapping *yaml.Node, at field, seen map[string]bool, visit func(string, *yaml.Node) error) (merged []*yaml.Node, err error) {
	own := map[string]int{}
	for i := 0; i < len(mapping.Content); i += 2 {
		keyNode, value := follow(mapping.Content[i]), follow(mapping.Content[i+1])
		name := keyNode.Value
		if err := r.spend(pairCost + len(name)); err != nil {
			return nil, err
		}
		switch first, repeated := own[name]; {
		case keyNode.Kind != yaml.ScalarNode:
			return nil, r.errorf(keyNode, at, "a key must be a single word")
		case repeated:
			return nil, r.errorf(keyNode, at.key(name), "key %.60q is already given on line %d", name, first)
		case name == "<<" && value.Kind == yaml.SequenceNode:
			merged = append(merged, value.Content...)
		case name == "<<":
			merged = append(merged, value)
		case !seen[name]:
			seen[name] = true
			r.places[at.key(name)] = place{keyNode.Line, value}
			if err := visit(name, value); err != nil {
				return nil, err
			}
		}
		own[name] = keyNode.Line
	}
	return merged, nil
}

// line returns the line of a field, or else of the nearest one above it that the file has.
func (r *reader) line(f field) int {
	for at := f; at != ""; at = at.parent() {
		if origin, ok := r.inherited[at]; ok {
			return r.line(field(strings.TrimPrefix(string(origin+f[len(at):]), ".")))
		}
		if p, ok := r.places[at]; ok {
			if i, ok := leadingIndex(f[len(at):]); ok && p.value.Kind == yaml.SequenceNode && i < len(p.value.Content) {
				return p.value.Content[i].Line
			}
			return p.line
		}
		// A command that is one string fills the field shell.
		if stem, ok := strings.CutSuffix(string(at), "shell"); ok && r.places[field(stem+"command")].line > 0 {
			return r.places[field(stem+"command")].line
		}
	}
	return 0
}

func leadingIndex(f field) (int, bool) {
	digits, _, _ := strings.Cut(strings.TrimPrefix(string(f), "["), "]")
	i, err := strconv.Atoi(digits)
	return i, err == nil && i >= 0 && strings.HasPrefix(string(f), "[")
}

func (f field) parent() field { return f[:max(0, strings.LastIndexAny(string(f), ".["))] }

// last names the field as the file does.
func (f field) last() string {
	name, _, isElement := strings.Cut(string(f[strings.LastIndexByte(string(f), '.')+1:]), "[")
	switch {
	case f == "":
		return "a job file"
	case isElement:
		return "an entry of " + name
	}
	return name
}
