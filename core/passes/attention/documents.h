// What the graph shows about the document numbers that a mask compares.
//
// `transformers` numbers packed documents by counting the places where the position does not go up
// by one, and then compares positions, and not places, to make each document causal:
//
//   positions  0 1 2 0 1      documents = cumsum(diff(positions) != 1) = 0 0 0 1 1
//   seen = documents[query] == documents[key]  and  positions[key] <= positions[query]
//
// Within one document, positions differ by just as much as places do. So the second term can be
// written as key <= query, which is a band.
#pragma once

#include "core/passes/attention/tracer.h"

namespace shardwright::internal::masks {

struct DocumentFacts {
  bool are_same = false;  // Whether queries and keys have one list of documents.
  // Formulas for numbers that go up by one from token to token within a document, or -1.
  int query_positions = -1;
  int key_positions = -1;
};

DocumentFacts facts_of_documents(int of_query, int of_key, Tracer& tracer);

// A condition that equals `condition` wherever the query and the key are in one document.
int within_a_document(int condition, const DocumentFacts& facts, Formulas& formulas);

}  // namespace shardwright::internal::masks
